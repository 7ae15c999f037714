"""What verl and ms-swift read before they build a model: a config and a tokenizer."""

import shutil
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from tests.support.models import VOCABULARY

CONFIG = Path(__file__).parents[2] / "megatron_moe_ext/demo/qwen3moe_dense0/config.json"


def write_model_folder(folder):
    """The text of token 7 is "07"."""
    words = [*(f"{i:02}" for i in range(VOCABULARY)), "<|im_end|>"]
    tokenizer = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="00", eos_token=words[-1])
    fast.save_pretrained(folder)
    shutil.copy(CONFIG, folder)
