"""The signals that stop a worker or a draft server."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Returns SIGINT, SIGTERM and, unless it is ignored as under nohup, SIGHUP."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]
