-- Deletes the vectors of an embedding request's finished jobs, since nobody can resume it. If its
-- reply was `delivered`, their records go too. Otherwise those tell how it ended.
for _, id in ipairs(args.ids) do
  local request = load(id)
  if request.outcome == 'stop' then
    call('DEL', key('events', id))
    if args.delivered then call('DEL', key('request', id)) end
    charge(account_of(request, 'requests'), id)
  end
end
