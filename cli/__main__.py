"""The entry point. It imports next to nothing before it has made Ctrl-C quiet."""

import signal
import sys


def start() -> None:
    # Until `main` takes over there is nothing to clean up, and Python's own handler would print a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        import lowering  # noqa: F401
    except ImportError as error:  # it does not run on this platform
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    from .main import main

    main()


if __name__ == "__main__":
    start()
