-- Adds a reader to a request that has been queued. Returns its record as JSON, or nil.
local request = load(args.id)
if request.state == nil then return nil end
if is_open(request) and request.state ~= 'preparing' then add_reader(request, args.reader) end
return cjson.encode(request)
