"""Unblocks SIGTERM in each child of the fork server, which is the only process to import this.

The fork server starts with SIGTERM blocked, and the user's own code may start processes from it.
"""

import os
import signal

os.register_at_fork(
    after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
)
