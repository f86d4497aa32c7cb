"""Configs as editors and people save them."""

import gzip
import os

import pytest
from configs import meaning, write_fixture  # noqa: F401
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.loader import load_config

CLEAN = """\
model:
  class_path: model.py:Net
  init_args: {bias: false, name: café, dtype: null}
data:
  class_path: a.B
  batch_size: 32
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.001, momentum: 0.9}
precision: fp16
steps: 1000
"""
MERGED = "defaults: &d {lr: 5, momentum: 0.9}\n" + CLEAN.replace(
    "lr: 0.001, momentum: 0.9", "<<: *d, lr: 0.001"
)
SAME = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "markers": f"%YAML 1.1\n---\n{CLEAN}...\n".encode(),
    "comments": ("# é\n" + CLEAN.replace("\n", "  # note\n\n")).encode(),
    "tabs that are not indentation": CLEAN.replace("steps: 1000", "steps:\t1000\t# note\n\t").encode(),
    "trailing tabs": CLEAN.replace("\n", "\t\n").encode(),
    "pasted spaces": CLEAN.replace(" ", "\xa0").encode(),
    **{
        f"{comment[:3]} in {name}": f"# {comment}\n{CLEAN}".encode(name)
        for comment in ("é" * 200, "━" * 60, "-=*" * 90, "学习率 🚀", "coding: latin-1")
        for name in ("utf-8", "utf-16", "utf-16-le", "utf-16-be")
    },
    **{
        f"a comment in {name}": f"# {comment}\n".encode(name) + CLEAN.encode("cp1252")
        for comment, name in [("日本語のコメント", "shift_jis"), ("学习率", "gbk"), ("привет, мир", "cp1251")]
    },
    "a long run of comments": ("#" * 3000 + "\n" + CLEAN).encode(),
    "merge key": MERGED.encode(),
    "merge list": MERGED.replace("*d, lr: 0.001", "[{lr: 0.001}, *d]").encode(),
    "anchor holder": ("x-size: &n 32\n" + CLEAN.replace("32", "*n")).encode(),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    **{
        new: CLEAN.replace(old, new).encode()
        for old, spellings in {
            "0.001": ["1e-3", "1.0E-3", ".001", "!!float 1e-3"],
            "1000": ["1_000", "1e3", '"1000"', "'1_000'", "1000.0", "+1000", "01000"],
            "true": ["yes", "On", "TRUE", '"true"'],
            "false": ["no", "off", "False"],
            "fp16": ["FP16", "16-mixed", "float16", "16"],
            "null": ["~", "None"],
        }.items()
        for new in spellings
    },
}


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_files_result(write, name):
    path = write("mon dossier é/c.yaml", CLEAN)
    clean = meaning(load_config(path))
    assert clean["optimizer"]["init_args"] == {"lr": 0.001, "momentum": 0.9}
    assert clean["model"]["init_args"] == {"bias": False, "name": "café", "dtype": None}
    path.write_bytes(SAME[name])
    assert meaning(load_config(path)) == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["€5 – “x”", "größe µs ×2", "ÀÉÎÕÜ", "½ § ©", "cc™a™", "“…€c…"])
def test_a_value_keeps_its_letters(tmp_path, name, encoding):
    (path := tmp_path / "c.yaml").write_bytes(CLEAN.replace("café", name).encode(encoding))
    assert load_config(path).model.init_args["name"] == name


def test_a_tilde_is_the_home_folder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("c.yaml", CLEAN.replace("café", "~/données") + "init_from: ~/my weights.pt")
    config = load_config("~/c.yaml")
    assert config.init_from == tmp_path / "my weights.pt"
    assert config.model.init_args["name"] == f"{tmp_path}/données"


def alias_bomb():
    lines = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["x-0: &a0 [1]", *lines])


REFUSED = {
    "tab": (CLEAN.replace("  shuffle", "\tshuffle"), ":7: YAML does not allow a tab"),
    "duplicate": (CLEAN + "steps: 5", ":13: duplicate key `steps` (first on line 12)"),
    "empty": ("", ": the file is empty"),
    "only comments": ("# soon\n---\n", ": the file is empty"),
    "list": ("- a", ":1: expected `key: value` lines, not a list"),
    "two documents": (CLEAN + "---\nsteps: 1", ":14: a second YAML document"),
    "indentation": (CLEAN.replace("  shuffle", " shuffle"), ":7: this line does not fit"),
    "over-indented": (CLEAN.replace("  shuffle", "    shuffle"), ":7: unexpected `:`"),
    "no space": (CLEAN.replace("precision: ", "precision:"), ":11: expected `key: value`"),
    "open bracket": (CLEAN.replace("0.9}", "0.9"), ":10: not valid YAML"),
    "open quote": (CLEAN + "device: 'cpu\nseed: 1", ":13: the quote that opens here"),
    "backslash": (CLEAN + 'init_from: "C:\\Users"', ":13: a backslash starts an escape"),
    "conflict": (CLEAN + "<<<<<<< HEAD\nseed: 1\n=======\n", ":13: the file has an unresolved merge"),
    "fence": (f"```yaml\n{CLEAN}```", ":1: a Markdown code fence"),
    "python tag": (CLEAN + "seed: !!python/object/apply:os.getpid []", ":13: the tag `!!python/object"),
    "unknown alias": (CLEAN + "seed: *nope", ":13: `*nope` needs"),
    "circular alias": (CLEAN + "graph: &g {warmup: *g}", ":13: `*g` needs a finished"),
    "merged number": (CLEAN + "<<: 3", ":13: `<<` merges a mapping"),
    "anchored typo": (CLEAN + "schedular: &s {}", ":13: unknown key `schedular`"),
    "escape code": (CLEAN + "seed: \x1b[0m1", ":13: YAML allows no control character"),
    "binary": (gzip.compress(CLEAN.encode()), ": this is a binary file"),
    "a zero byte": (CLEAN + "\0", ": this is a binary file"),
    "zero bytes": (CLEAN + "\0\0", ": this is a binary file"),
    "large": (CLEAN + "#" * 300_000, ": the file is larger than 256 KiB"),
    "deep": ("a: " + "[" * 100_000, ":1: values nest more than 64 deep"),
    "deep through aliases": (
        "\n".join(["x-0: &a0 1", *(f"x-{n}: &a{n} [*a{n - 1}]" for n in range(1, 99))]),
        ":65: values nest more than 64 deep",
    ),
    "alias bomb": (alias_bomb(), ":6: more than 20,000 values"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_with_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    path = tmp_path / "c.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}{message}")


def test_what_is_not_a_config_file_is_named(write, tmp_path):
    write("linear.yaml", CLEAN)
    os.mkfifo(tmp_path / "pipe")
    for path, words in [
        (tmp_path, r"this is a folder.*linear\.yaml"),
        (tmp_path / "lienar.yaml", r"no such file. Did you mean `linear\.yaml`"),
        (tmp_path / "pipe", "a pipe or a device"),
        (write("train.py", "import torch"), r"not a \.py file"),
    ]:
        with pytest.raises(ConfigError, match=words):
            load_config(path)


PIECES = st.sampled_from([*"\n\t:-[]{},&*!|>'\"#%?\\ \x85\ud7ff", "<<: ", "1e999", "null", "!!int ", "---\n"])


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, len(MERGED)), st.integers(0, 12), PIECES), min_size=1, max_size=4))
def test_a_damaged_file_loads_or_is_refused_at_a_place(tmp_path, edits):
    text = MERGED
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    path = tmp_path / "c.yaml"
    path.write_text(text, encoding="utf-8")
    try:
        assert load_config(path).model.class_path
    except ConfigError as error:
        assert error.place.file == str(path)
