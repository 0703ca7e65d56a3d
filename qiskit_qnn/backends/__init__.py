"""The places where circuits run: simulators, rehearsals of a device, and real devices."""
