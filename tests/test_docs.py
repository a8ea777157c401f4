"""The manual's code blocks run, its links lead somewhere, and its references are complete."""

import glob
import inspect
import re
import shlex
import shutil
import subprocess
import tomllib
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pytest
import torch
import typer

import shardkit
from shardkit.cli import app
from shardkit.torch import Loader
from tests.cli.running import run
from tests.manual_files import write_sources

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("benchmarks/*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCE = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def path_of(page):
    return page.relative_to(ROOT).as_posix()


class Block(NamedTuple):
    excuse: str
    language: str
    code: str


def blocks_of(page):
    blocks = map(Block._make, FENCE.findall(page.read_text()))
    return [block for block in blocks if block.language in ("python", "sh")]


# What a reader already has at hand: for a block that holds the key, this code runs first.
GIVEN = {
    "criterion(": "model = tiny_model(); criterion = torch.nn.CrossEntropyLoss()",
    "init_process_group()": "checkpoint = {'loader': Loader('out/train', 256, shuffle=True).state_dict()}",
    "Accelerator(": "model = tiny_model(); optimizer = sgd(model); checkpoint = None",
    "TrainingArguments(": "from tests.torch.trainers import tiny_vit; model, checkpoint = tiny_vit(0, (16, 21)), None",
    "trainer.fit(": "trainer, module = lightning_parts(); checkpoint = None",
    "model.fit(": "model = keras_model()",
    "strategy.": "import tensorflow as tf; strategy = tf.distribute.get_strategy()",
    "names_in_train0_csv": "names_in_train0_csv = ['p0', 'p1']",
    "convert(dataset,": "dataset = [(np.zeros((24, 32, 3), 'uint8'), label) for label in (0, 1)]",
    "ds.patches(": "ds = shardkit.open('out/'); result = np.zeros((8, 12, 12)); predict = lambda image: image[..., 0]",
    "class VideoModel": """
from types import SimpleNamespace
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = tiny_model(), torch.nn.Linear(2, 2)
nn = SimpleNamespace(Module=Layers)
optimizer = SimpleNamespace(zero_grad=lambda: model.zero_grad(), step=lambda: sgd(model).step())
torch.distributed.init_process_group()
""",
}


def tiny_model():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def keras_model():
    import keras

    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def lightning_parts():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_model()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["label"])

        validation_step = training_step

        def configure_optimizers(self):
            return sgd(self)

    return lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False), Module()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    write_sources(root)
    return root


@pytest.fixture
def workplace(sources, tmp_path, monkeypatch):
    """A folder of sources, and the variables that torchrun gives a single rank."""
    monkeypatch.chdir(shutil.copytree(sources, tmp_path / "work"))
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    with joblib.parallel_config(n_jobs=1):
        yield


def provide_out(code, writes_out):
    """Every example calls its dataset out/: clear it for one that writes it, and make it for one that reads it."""
    wanted = Path("out/train" if "out/train" in code else "out", "manifest.json")
    is_read = "out/" in code and not writes_out
    if writes_out or (is_read and not wanted.exists()):
        shutil.rmtree("out", ignore_errors=True)
    if is_read and not wanted.exists():
        split = {"split": "train=0.6,val=0.4"} if "out/train" in code else {}
        shardkit.convert("photos", "out", resize=16, normalize="imagenet", dtype="uint8", **split)


def run_shell(code):
    for line in filter(str.strip, code.replace("\\\n", " ").splitlines()):
        program, *words = shlex.split(line, comments=True)
        assert program == "shardkit", line
        writes_out = words[0] == "convert" and "out/" in words[2:] and "--append" not in words
        if "--append" in words:
            shutil.copy("imgs/p0.jpg", "photos/cat/new.jpg")
        provide_out(" ".join(words), writes_out)
        words = [path for word in words for path in (sorted(glob.glob(word)) if "?" in word else [word])]
        outcome = run(*words, *(["--seconds", "0.2"] if words[0] == "bench" else []))
        falls_short = "--need" in words and "No: you need" in outcome.out
        assert outcome.status == int(falls_short), f"{line}\n{outcome.err}"


def run_python(code, names, page):
    provide_out(code, writes_out=bool(re.search(r'convert\([^,]+, "out/"', code)))
    try:
        for key, given in GIVEN.items():
            if key in code:
                exec(given, names)
        exec(compile(code, page.name, "exec"), names)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


# The page of datasets needs a miniature of each, and so has a test of its own: sources/test_well_known.py.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page) and page.stem != "datasets"], ids=path_of)
def test_code_blocks_run(page, workplace):
    helpers = {helper.__name__: helper for helper in (tiny_model, sgd, keras_model, lightning_parts)}
    names = {"shardkit": shardkit, "Loader": Loader, "torch": torch, "np": np, "device": "cpu", **helpers}
    for excuse, language, code in blocks_of(page):
        assert excuse or "://" not in code, f"This block would reach another host. Mark it as not run:\n{code}"
        if excuse and language == "sh":
            subprocess.run(["sh", "-n"], input=code, text=True, check=True)
        elif excuse:
            compile(code, page.name, "exec")
        elif language == "sh":
            run_shell(code)
        else:
            run_python(code, names, page)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_readme_names_every_page_and_extra():
    readme = PAGES[0].read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [path for path in map(path_of, PAGES[1:]) if f"({path})" not in readme] == []
    assert [extra for extra in extras if f"`{extra}`" not in readme] == []


def test_architecture_names_real_files():
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()):
        assert (ROOT / name).exists() or (ROOT / "shardkit" / name).exists(), name


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reference_lists_exactly_the_flags(name):
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("-")}
    assert set(re.findall(r"`(-[\w-]+)`", section("cli.md", name))) | {"--json"} == flags


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_groups(name):
    text = run(name, "--help").out
    assert f"shardkit {name} " in text.partition("Example")[2]
    groups = {getattr(parameter, "rich_help_panel", None) for parameter in COMMANDS[name].params} - {None}
    assert groups or len(COMMANDS[name].params) < 8
    assert [group for group in groups if f"\n{group}:" not in text] == []


def assert_listed(name, value, text):
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if not callable(value) or is_error or value is shardkit.Dataset or name == "Trainer":
        assert f"`{name}`" in text
    else:
        parameters = [part for part in inspect.signature(value).parameters.values() if part.name != "self"]
        arguments = ("**" * (part.kind is part.VAR_KEYWORD) + part.name for part in parameters)
        assert f"`{name}({', '.join(arguments)})`" in text


@pytest.mark.parametrize("suffix", ["", ".torch", ".transforms", ".transformers", ".tensorflow", ".webdataset"])
def test_api_reference_lists_every_name_and_argument(suffix):
    module = import_module(f"shardkit{suffix}")
    text = section("api.md", module.__name__)
    for name in module.__all__:
        value = getattr(module, name)
        assert_listed(name, value, text)
        if value in (shardkit.Dataset, Loader):
            for member in {*dir(value), *inspect.get_annotations(value)}:
                if not member.startswith("_"):
                    assert_listed(member, getattr(value, member, None), text)
