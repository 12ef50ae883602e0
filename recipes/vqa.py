"""Fine-tune a model to answer questions about medical images.

accelerate launch recipes/vqa.py                      # synthetic phantoms, to see it work
accelerate launch recipes/vqa.py --dataset slake --output_dir outputs/slake
accelerate launch recipes/vqa.py --dataset scans/questions.xlsx --init_from radiology
"""

from medgen.training.arguments import parse_settings
from medgen.training.run import run_recipe

if __name__ == "__main__":
    run_recipe(parse_settings(__doc__, output_dir="outputs/vqa"))
