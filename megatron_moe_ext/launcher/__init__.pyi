from .grpo import advantages as advantages
from .policy import Policy as Policy
from .policy import Scores as Scores
from .sglang import SGLang as SGLang
from .vllm import VLLM as VLLM
