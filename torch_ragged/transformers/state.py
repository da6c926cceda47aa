"""What an unpadded call tells the code that runs under it."""

import threading


class _Call(threading.local):
    is_running = False  # then inner models have nothing to take off
    has_holes = True


call = _Call()
