-- Cancels a request in any state, with its other choices if it has n > 1.
local ids = args.id .. ' ' .. (call('HGET', key('request', args.id), 'others') or '')
for id in string.gmatch(ids, '%S+') do
  local request = load(id)
  if is_open(request) then cancel(request) end
end
