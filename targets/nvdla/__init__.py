"""This package writes a clean graph as a Caffe network and a table of scales for NVDLA's compiler."""
