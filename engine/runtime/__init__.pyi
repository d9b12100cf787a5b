from . import device_probe as device_probe
