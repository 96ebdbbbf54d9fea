"""The architectures whose graphs in llama.cpp can feed a trained head.

llama.cpp has no call that says so, and aborts on a missing output. A test keeps these sets equal to
what its pinned source builds.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The input of any layer can be read, as EAGLE-3 and DFlash heads need.
TAPS_LAYERS = _names("""
    bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa
    granitehybrid granitemoe graniteswitch hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3
    llama llama-embed maion-coder mimo2 minicpm minimax-01 minimax-m2 minimax-m3 mistral-large4
    muse-glimmer muse-spark nanbeige nemotron_h nemotron_h_moe qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3tts qwen3vl qwen4exp ricursive sensenova_u1 zaya1
""")
# The last layer's output can be read in the same way, as the input of a layer after it.
TAPS_LAST_OUTPUT = _names("deepseek4 mimo2 minimax-m3 mistral-large4 nemotron_h nemotron_h_moe")
# The final hidden state can be read. EAGLE-3 takes that for the last layer's output.
GIVES_FINAL_STATE = _names("""
    bailingmoe3 cohere2moe deepseek2 deepseek2-ocr deepseek32 deepseek4 dflash eagle3 gemma4
    gemma4-assistant glm-dsa glm4moe glm5-next gpt-oss hy_v3 mellum mimo2 mistral4 nemotron_h
    nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0
""")
# MTP layers can be run: several, or only if there is just one.
RUNS_MTP_LAYERS = _names("hy_v3 mimo2 step35")
RUNS_ONE_MTP_LAYER = _names("""
    bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next mellum
    nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp xing4_0
""")
