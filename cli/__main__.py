"""The entry point. It imports next to nothing before it has made Ctrl-C quiet."""

import signal


def start() -> None:
    # Until `main` takes over there is nothing to clean up, and Python's own handler would print a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .main import main

    main()


if __name__ == "__main__":
    start()
