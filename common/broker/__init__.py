"""Everything that knows how Paceline's data lies in Redis.

Each change of state is one Lua script in `lua/`, so no crash leaves one half done. Gateways call
them through `gateway_side`, workers through `worker_side`, and drafters through `drafter_side`.
"""
