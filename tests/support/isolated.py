"""Functions for the checking process to call, which it finds by their module."""

import os
import time

import ansorlite as al


def process_id(device):
    return os.getpid()


def refuse(device):
    raise al.Error("refused")


def abort(device):
    os._exit(1)


def sleep(device, seconds):
    time.sleep(seconds)
