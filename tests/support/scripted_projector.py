"""A projector for the scripted model. An image takes a cell for each ten pixels of its width."""

import numpy as np

from worker.backend.vision import Tile


class ScriptedProjector:
    def __init__(self, model):
        self._model = model
        self.prompts = []  # the images of each job

    def lay_out(self, images):
        self.prompts.append(list(images))
        return [[Tile(cells := max(image.width // 10, 1), cells)] for image in images]

    def encode(self, images, tiles):
        return _Encoding(max(images[-1].width // 10, 1))

    def decode(self, span, tile, first, embeddings):
        self._model.memory.run([span])


class _Encoding:
    def __init__(self, cells):
        self._cells = cells

    def advance(self, seconds):
        return np.zeros((self._cells, 1), np.float32)

    def close(self):
        pass
