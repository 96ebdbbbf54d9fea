-- Cancels a request in any state. With `abandon`, its own gateway is giving it up, so an id that
-- was only reserved becomes free again.
local request = load(args.id)
if request.state == nil or request.state == 'finished' then return end
if request.state == 'preparing' and args.abandon then
  return call('DEL', key('request', args.id))
end

-- The message makes a cancel fast. The flag makes it sure: every commit reads it.
call('HSET', key('request', args.id), 'cancelled', 1)
call('HSETNX', key('request', args.id), 'cancelled_at', now())
if request.state == 'queued' then
  finish(request, ENDING.abort, 'abort')
elseif request.state == 'running' then
  call('PUBLISH', key('cancels', request.worker), args.id)
end
