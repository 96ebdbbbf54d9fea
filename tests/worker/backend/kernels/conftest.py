import platform
from contextlib import closing

import pytest

from benchmarks.kernels.graph import Graph, own_kernels

# Elsewhere there are no kernels to test. Here, kernels that are missing fail every test.
collect_ignore_glob = (
    [] if (platform.system(), platform.machine()) == ("Linux", "x86_64") else ["*"]
)


@pytest.fixture
def kernels():
    loaded = own_kernels()
    # An earlier test may have loaded a model without repacking, which turns the kernels off.
    loaded.use(loaded.instruction_sets[0])
    yield loaded
    loaded.use(loaded.instruction_sets[0])


@pytest.fixture
def graph(kernels):
    with closing(Graph()) as graph:
        yield graph
