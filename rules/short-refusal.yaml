# The server is unavailable for a second and a half: it ends the open calls, and refuses new ones.
# That begins one second after the first connection or call. A careful client waits longer after each refusal, and
# then carries on. One with no back-off makes hundreds of calls.
rules:
  - name: short-refusal-streams
    at: now
    after: &begins {traffic: 1s}
    for: &lasts 1500ms
    optional: true
    do: &refuse
      status: {code: UNAVAILABLE, message: "the server is briefly unavailable"}
  - name: short-refusal-calls
    after: *begins
    for: *lasts
    do: *refuse
