"""Counts the micro-batches that llama.cpp runs, from the graphs that it hands to its backend."""

from ctypes import c_char_p, c_int64, c_void_p

import llama_cpp

from worker.backend.llama.ggml import bind

_name = bind("ggml_get_name", c_char_p, c_void_p)
_rows = bind("ggml_nrows", c_int64, c_void_p)

# The input of the first layer, which has a row for each token. LFM2 has a name of its own for it.
_FIRST_NORMS = b"attn_norm-0", b"model.layers.{}.operator_norm-0"


class MicroBatches:
    """Watches the contexts that are opened inside `with`."""

    def __init__(self, monkeypatch):
        self.passes = []  # for each call of `decode`: its spans, and its micro-batches' sizes
        self._monkeypatch, self._sizes = monkeypatch, []
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._see)
        self._default_params = llama_cpp.llama_context_default_params

    def __enter__(self):
        self._monkeypatch.setattr(llama_cpp, "llama_context_default_params", self._params)
        return self

    def __exit__(self, *_):
        self._monkeypatch.setattr(llama_cpp, "llama_context_default_params", self._default_params)

    def watch(self, model):
        decode = model.decode

        def watched(spans):
            self._sizes = []
            self.passes.append((list(spans), self._sizes))
            return decode(spans)

        self._monkeypatch.setattr(model, "decode", watched)
        return model

    def _params(self):
        params = self._default_params()
        params.cb_eval = self._callback
        return params

    def _see(self, tensor, is_asked, _):
        if _name(tensor) in _FIRST_NORMS:
            self._sizes.append(_rows(tensor))
        return False
