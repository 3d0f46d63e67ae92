# Nothing here is rare enough to need the constant bonus that cloud's generated fleets have.
entropy_bonus: 0.03
entropy_schedule: linear
