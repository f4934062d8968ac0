"""This package is the front end for Caffe. It needs neither Caffe nor protoc."""
