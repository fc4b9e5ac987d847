from models.fixtures import device, strict_inference

__all__ = ["device", "strict_inference"]
