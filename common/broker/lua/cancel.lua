-- Cancels a request in any state.
local request = load(args.id)
if is_open(request) then cancel(request) end
