-- Cancels a request in any state, with its other choices if it has n > 1.
local ids = args.id .. ' ' .. (call('HGET', key('request', args.id), 'others') or '')
for id in string.gmatch(ids, '%S+') do
  local request = load(id)
  local is_uncounted = request.state == 'preparing' -- and its record is now retained all the same
  if is_open(request) then cancel(request) end
  if is_uncounted then
    charge(account_of(request, 'requests'), id)
    keep_account(account_of(request, 'requests'), request)
  end
end
