"""The parts that vision towers and their processors share."""
