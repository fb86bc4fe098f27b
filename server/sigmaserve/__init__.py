"""An inference server for diffusion image generation."""

import os

# OpenVINO sends telemetry at import time unless this variable is already set.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
