"""The user's Hugging Face settings, from before `conftest` takes the tests off the network."""

import os

_NAMES = ("HF_HOME", "HF_HUB_OFFLINE", "XDG_CACHE_HOME")

# An xdist worker inherits these, and so never saves what its parent has already changed.
for _name in _NAMES:
    os.environ.setdefault(f"USERS_{_name}", os.environ.get(_name, ""))


def online():
    """An environment for a subprocess that may download a model."""
    own = {name: os.environ[f"USERS_{name}"] for name in _NAMES}
    return {name: value for name, value in (os.environ | own).items() if value}
