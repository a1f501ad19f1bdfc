"""Only the fork server imports this. It has SIGTERM blocked, and may serve the user's code too."""

import os
import signal

os.register_at_fork(
    after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
)
