"""`moe-ext run`, around programs that do not train."""

import json
import os
import sys

import pytest

from tests.support import commands
from tests.support.data import ROOT

PYTHON = ["--", sys.executable, "-c"]


@pytest.fixture
def run(tmp_path):
    """Runs the command in `tmp_path`, which is also on the user's PYTHONPATH."""

    def run(*words, **options):
        options = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "cwd": tmp_path} | options
        return commands.python("-m", "megatron_moe_ext", "run", *words, **options)

    return run


def test_arguments_and_the_exit_code_pass_unchanged(run):
    words = ["two words", "$HOME; `id` > out", "*", "'\"\\", "", "--config", "--help", "--", "é"]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    out, err = run(*PYTHON, code, *words, code=7)
    assert json.loads(out) == words and err == ""


def test_a_shell_script_gets_the_usual_signals(run):
    assert run("sh", "-c", "yes | head -n 1; kill $$", code=-15) == ("y\n", "")


def test_the_config_is_found_from_any_folder(run, tmp_path):
    (tmp_path / "my plugin.yaml").write_text("strict: true")
    show, wanted = ["printenv", "MOE_EXT_CONFIG"], (f"{tmp_path / 'my plugin.yaml'}\n", "")
    assert run("--config", "my plugin.yaml", *show, MOE_EXT_CONFIG="overruled.yaml") == wanted
    assert run(*show, MOE_EXT_CONFIG="my plugin.yaml") == wanted


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--config", "absent.yaml", "--", "echo", "ran"], "absent.yaml"),
        (["--config", "typo.yaml", "--", "echo", "ran"], "spare_experts"),
        (["--", "no-such-program"], "Cannot start 'no-such-program': No such file"),
        (["--", "./typo.yaml"], "Cannot start './typo.yaml': Permission denied"),
        (["--", "echo ran"], "unquoted"),
        (["--", "A=1", "echo", "ran"], "put env in front"),
        (["--config", "", "--", "echo", "ran"], "--config is empty"),
        (["--config", "/dev/null", "--", "echo", "ran"], "no regular file"),
        (["--", ""], "Cannot start ''"),
    ],
)
def test_bad_input_starts_nothing(words, cause, run, tmp_path):
    (tmp_path / "typo.yaml").write_text("spare_experts: 1")
    out, err = run(*words, code=2)
    [line] = err.splitlines()
    assert out == "" and cause in line


@pytest.mark.parametrize("also", ["", f"{ROOT / 'patches'}{os.pathsep}"], ids=["alone", "patches"])
def test_other_processes_import_nothing_and_keep_their_own_sitecustomize(also, run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    loaded = "[name for name in sys.modules if name.startswith(('mega', 'torch', 'wrapt'))]"
    path = f"{also}{tmp_path}{os.pathsep}{ROOT}"
    assert run(*PYTHON, f"import sys; print(sys.runs, {loaded})", PYTHONPATH=path) == ("1 []\n", "")


@pytest.mark.parametrize("package", ["verl", "swift.megatron", "slime", "miles", "nemo_rl"])
def test_a_trainer_without_the_modules_to_hook_does_not_import(package, run, tmp_path):
    tmp_path.joinpath(*package.split(".")).mkdir(parents=True)
    (tmp_path / package.partition(".")[0] / "__init__.py").touch()
    last = run(*PYTHON, f"import {package}", code=1)[1].splitlines()[-1]
    assert "megatron-moe-ext is written for" in last and f"the module {package}." in last


def test_a_python_without_the_plugin_does_not_train(run, tmp_path):
    commands.python("-m", "venv", "--without-pip", tmp_path / "other")
    # As if installed: the checkout is the first Python's folder, and is not on PYTHONPATH.
    code = "import sys; sys.path.remove('')\ntry: import verl\nexcept ImportError: pass"
    other, folder = [tmp_path / "other/bin/python", "-c", code], tmp_path / "trainers"
    folder.mkdir()
    (folder / "verl.py").touch()  # a user's own module is no trainer
    run(*other, cwd=ROOT, PYTHONPATH=str(folder))
    (folder / "verl").mkdir()
    (folder / "verl" / "__init__.py").touch()
    _, err = run(*other, cwd=ROOT, PYTHONPATH=str(folder), code=1)
    assert "Install megatron-moe-ext into its environment" in err.splitlines()[-1]
