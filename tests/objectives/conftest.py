import json
import sys

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes rows as JSON Lines, or a module, into the folder in which commands run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def to_file(name, content):
        text = (
            content if isinstance(content, str) else "".join(json.dumps(x) + "\n" for x in content)
        )
        (tmp_path / name).write_text(text)
        sys.modules.pop("mine", None)
        return name

    yield to_file
    sys.modules.pop("mine", None)
