-- Adds a reader to a request that has been queued. Returns its record as JSON, or nil, or 0 if it
-- has the most readers allowed. They are limited because each event loops over them.
local request = load(args.id)
if request.state == nil then return nil end
if is_open(request) and request.state ~= 'preparing' then
  local _, others = string.gsub((other_readers(request, args.reader)), '%S+', '')
  if others >= args.max_readers then return 0 end
  add_reader(request, args.reader)
end
return cjson.encode(request)
