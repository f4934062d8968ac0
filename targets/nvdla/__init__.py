"""Writes a clean graph as the Caffe network and the table of scales that NVDLA's compiler reads rightly."""
