-- A gateway looks after its open requests: keeps them from expiring, and ends those that would
-- otherwise hang. Returns the number of each one's last event, or -1 if Redis has lost it.
local last_events = {}
for i, id in ipairs(args.ids) do
  local request = load(id)
  if request.state == 'running' and is_orphaned(request) then
    give_up(request, 'worker_lost')
  elseif request.state == 'queued' and call('HGET', rq_key('job', id), 'status') ~= 'queued' then
    give_up(request, 'request_lost') -- deleted or cancelled through RQ
  elseif request.state == 'queued' and call('EXISTS', key('served', request.queue)) == 0 then
    give_up(request, 'no_worker')
  elseif request.state ~= 'finished' then
    keep_open(id)
  end
  last_events[i] = request.last_event or -1
end
return last_events
