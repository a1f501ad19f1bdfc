"""Installs the stand-in device in each process of a command, as soon as that imports torch.

Python imports this module at start-up because `launch.py` puts its folder on PYTHONPATH.
"""

import os
import sys
from importlib.util import find_spec


class _AfterTorch:
    """Waits for torch to be imported, so that processes without it stay as light as they are."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        sys.meta_path.insert(0, self)
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import_torch(module)
            from strict_device.installation import install

            install(os.environ["GALLEY_STAND_IN"])

        spec.loader.exec_module = import_and_install
        return spec


if "GALLEY_STAND_IN" in os.environ:
    sys.meta_path.insert(0, _AfterTorch())
