from . import checkpoint as checkpoint
from . import generation as generation
from . import module as module
