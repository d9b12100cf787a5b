from .equivalence import EQUIVALENCE_TOLERANCE as EQUIVALENCE_TOLERANCE
from .equivalence import compute_output_distance as compute_output_distance
from .evaluators import Evaluators as Evaluators
from .evaluators import create_evaluators as create_evaluators
from .pass_evaluator import EnginePassEvaluator as EnginePassEvaluator
