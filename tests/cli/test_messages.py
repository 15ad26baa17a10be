import re
from pathlib import Path

import yaml

from stallwatch._config import read_templates
from stallwatch._core.english import ENGLISH


def test_what_it_prints_loads_back_unchanged(cli):
    Path("messages.yaml").write_text(cli("messages").out)
    assert dict(read_templates("messages.yaml")) == ENGLISH


def test_a_comment_above_each_key_lists_its_placeholders(cli):
    printed = cli("messages").out
    comments = {key: names for names, key in re.findall(r"(?m)^# (\{.*)\n(\w+):", printed)}
    for key, template in yaml.safe_load(printed).items():
        assert comments.get(key, "").split() == re.findall(r"\{\w+\}", template)
