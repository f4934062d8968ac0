# Builds the parser on the machine that runs DeepStream.
DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda
CXXFLAGS ?= -O2 -Wall -Wextra

libenginery_parser.so: parser.cpp
	$(CXX) -std=c++17 -shared -fPIC $(CXXFLAGS) $(CPPFLAGS) \
		-isystem "$(DEEPSTREAM)/sources/includes" -isystem "$(CUDA)/include" -o $@ $<
