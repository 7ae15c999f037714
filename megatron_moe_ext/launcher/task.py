"""The user's prompts and reward function."""

import functools
import math
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_moe_ext.checks import brief
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.rollouts.payload import as_tokens
from megatron_moe_ext.rollouts.readers.records import read_records

# From a prompt's record, the generated token ids and their text.
Reward = Callable[[Mapping[str, Any], list[int], str], float]


def prompt_of(record: object, name: str) -> str | list[int]:
    """A record's token ids, or else its text."""
    fields = record if isinstance(record, Mapping) else {}
    prompt = fields.get("prompt")
    if (tokens := fields.get("prompt_token_ids")) is not None:
        with naming(name):
            prompt = as_tokens(tokens, "prompt_token_ids").tolist()
    elif not isinstance(prompt, str):
        prompt = None
    if not prompt:
        raise MoeExtError(f'{name} has no prompt. Give it "prompt_token_ids", or text as "prompt".')
    return prompt


def read_prompts(path: Path, vocab_size: int) -> list[Any]:
    records = []
    for name, record in read_records(path):
        prompt = prompt_of(record, name)
        if isinstance(prompt, list) and max(prompt) >= vocab_size:
            raise MoeExtError(
                f"{name} holds token {max(prompt)}, but the vocabulary has {vocab_size}. Use the "
                "model's own tokenizer."
            )
        records.append(record)
    if not records:
        raise MoeExtError(f"{path} holds no prompt. Write one JSON object on each line.")
    return records


@functools.cache
def import_reward(name: str) -> Reward:
    """`name` is `package.module:function` or `file.py:function`."""
    source, _, attribute = name.rpartition(":")
    try:
        is_file = source.endswith(".py")
        if is_file:  # as for a script, so that it can import the files beside it
            sys.path.append(str(Path(source).resolve().parent))
        found = runpy.run_path(source)[attribute] if is_file else pkgutil.resolve_name(name)
        if not callable(found):
            raise TypeError("it is not a function")
    except (Exception, SystemExit) as error:
        raise MoeExtError(
            f"reward: cannot import {name} ({type(error).__name__}: {error}). Write "
            "module:function or file.py:function."
        ) from None
    return found


def reward_of(reward: Reward, record: Mapping[str, Any], tokens: list[int], text: str) -> float:
    try:
        value = reward(record, tokens, text)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        problem = f"raised {error!r:.300} in {frame.filename}, line {frame.lineno},"
    else:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # no single number
            if math.isfinite(value):
                return float(value)
        problem = f"returned {brief(value)}"
    raise MoeExtError(
        f"The reward function {problem} for the prompt {brief(record)} and the answer "
        f"{brief(text or tokens)}. Make reward(record, token_ids, text) return a finite number."
    )
