"""The choice of a model's GGUF among a repository's files."""

import json
import re
import sys
from pathlib import Path

import pytest

from common.model_file.shards import shard_names
from paceline.models.listing import pick_gguf

COMPANIONS = ["mtp-q8_0", "m-mtp-Q8_0", "eagle3-Q8_0", "dflash-Q8_0", "dspark-Q8_0", "MMPROJ-Q8_0"]
COMPANIONS += ["imatrix", "MTP/m-MTP-Q8_0", "draft/m-Q8_0", "m-DFlash2-Q8_0", "vocoder-Q8_0"]


@pytest.mark.parametrize("companion", COMPANIONS)
def test_a_companion_is_not_taken_for_the_model(companion):
    files = [f"{companion}.gguf", "z-a-long-name-MTP-IQ4_XS.gguf"]
    assert pick_gguf(files, None) == pick_gguf(files, "iq4_xs") == files[1:]
    assert pick_gguf(files, "Q8_0") == []


def test_a_repository_of_drafts_gives_a_draft_model_but_no_head():
    assert pick_gguf(["m-DRAFT-0.6B-Q4_0.gguf"], None) == ["m-DRAFT-0.6B-Q4_0.gguf"]
    assert pick_gguf(["eagle3-m-Q8_0.gguf"], None) == []


def real_listings():
    """Reads the table of real repositories in llama.cpp's test, whose C++ is nearly JSON."""
    source = Path(sys.prefix, "share/llama.cpp/tests/test-model-resolution.cpp").read_text()
    table = re.search(r"real_repos\[] = (\{.*?\n});", source, re.DOTALL)[1]
    table = re.sub(r"(?m)^ *//.*", "", table).translate(str.maketrans("{}", "[]"))
    return json.loads(re.sub(r",\s*]", "]", table))


def test_real_repositories_give_a_whole_model_and_none_of_llama_cpps_sidecars():
    listings = real_listings()
    assert len(listings) > 100
    for _, entries, plans, _ in listings:
        names = (f"{n}-00001-of-{parts[0]:05}.gguf" if parts else n for n, *parts in entries)
        files = [shard for name in names for shard in shard_names(name)]
        sidecars = {file for plan in plans for file in plan[3:]}
        for quant, theirs, *_ in plans:
            picked = pick_gguf(files, quant or None)
            assert not sidecars.intersection(picked)
            # llama.cpp itself takes these for models.
            if theirs and not re.search("-draft-|MTP/", theirs):
                assert picked == shard_names(picked[0])
