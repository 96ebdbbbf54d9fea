"""The choice of a head or a projector among a repository's files."""

import pytest

from common.model_file.shards import shard_names
from paceline.models.companions import pick_companion
from tests.paceline.models.test_listing import real_listings


def test_real_repositories_give_the_companions_that_llama_cpp_takes():
    compared = 0
    for _, entries, plans, _ in real_listings():
        names = (f"{n}-00001-of-{parts[0]:05}.gguf" if parts else n for n, *parts in entries)
        files = [shard for name in names for shard in shard_names(name)]
        for quant, model, _, *theirs in plans:
            kinds = ("mmproj", "mtp", "dflash", "eagle3", "dspark")
            for kind, file in zip(kinds, theirs, strict=True):
                if file:
                    tag = None if kind == "mmproj" else quant
                    assert pick_companion(files, model or "none.gguf", kind, tag) == file
                    compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    ("files", "picked"),
    [
        (["MTP/m-MTP-BF16.gguf", "MTP/m-MTP-Q8_0.gguf"], "MTP/m-MTP-Q8_0.gguf"),
        (["MTP/mtp-m-Q4_0.gguf", "mtp-m-F16.gguf"], "mtp-m-F16.gguf"),
        (["other/mtp-o-Q4_0.gguf", "other/o-Q4_0.gguf"], None),
        (["m-MTP-Q4_0.gguf", "mtp-notes.md"], None),
    ],
)
def test_a_folder_of_heads_is_the_last_resort_and_another_models_is_none(files, picked):
    assert pick_companion(files, "Q4/m-Q4_K_M.gguf", "mtp") == picked
