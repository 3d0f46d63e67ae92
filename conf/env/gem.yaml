defaults:
  - /schema/game@_here_
  - _self_

_target_: opsarena.envs.text.games.make_games
name: gem
id: ???
