"""The binding to llama.cpp. No ctypes object leaves this package."""
