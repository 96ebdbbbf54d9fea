"""The class that runs each kind of head."""

from worker.backend.llama.heads.base import LlamaHead
from worker.backend.llama.heads.mtp import MtpHead

HEAD_CLASSES: dict[str, type[LlamaHead]] = {"mtp": MtpHead}
