"""`auto` as one ONNX file that goes on adapting, made from the pieces of its torch step."""
