"""The class that runs each kind of head."""

from common.model_file.heads import HeadKind
from worker.backend.llama.heads.base import LlamaHead
from worker.backend.llama.heads.dflash import DflashHead, DsparkHead
from worker.backend.llama.heads.eagle3 import Eagle3Head
from worker.backend.llama.heads.gemma4 import Gemma4Head
from worker.backend.llama.heads.lattice import Dflash2Head, LilicorrHead
from worker.backend.llama.heads.mtp_layers import LayeredMtpHead

HEAD_CLASSES: dict[HeadKind, type[LlamaHead]] = {
    "mtp": LayeredMtpHead,
    "gemma4": Gemma4Head,
    "eagle3": Eagle3Head,
    "dflash": DflashHead,
    "dspark": DsparkHead,
    "dflash2": Dflash2Head,
    "lilicorr": LilicorrHead,
}
