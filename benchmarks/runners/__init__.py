"""The sides in `benchmarks.speed`. Each is a function of the device, a seed and whether it is only warming up.

It trains, and returns its rate. The libraries are imported inside, since that counts as start-up time.
"""
