# For running Litestream yourself, instead of `swb backup --follow`:
#
#   litestream replicate -config litestream.yml
#
# Use a release after 0.5.16. Earlier ones have a rare race that can corrupt the live database.
# Credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

snapshot:
  interval: 24h
  retention: 168h

dbs:
  - path: ${HOME}/.local/state/swb/swb.db
    replica:
      # One path for each host. Two hosts on one path overwrite each other, with no error.
      url: ${REPLICA}
