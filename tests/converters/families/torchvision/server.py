"""Answers the calls that would each start a PyTorch process, so that the tests import torchvision once."""

import importlib
import socket
import sys
import traceback

from converters.errors import EngineryError
from converters.isolation.channel import Channel

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    while request := channel.receive():
        module, name = request[0].split(":")
        try:
            channel.send(getattr(importlib.import_module(module), name)(**request[1]))
        except EngineryError as error:
            channel.send(EngineryError(error.cause, error.fix))
        except Exception:
            channel.send(EngineryError(traceback.format_exc()))
