"""Reads the weights of models that optimum-intel has exported to OpenVINO's format, without OpenVINO.

An export is a graph in XML and a file of its constants. The graph is never run: it only says which constant is which
of the original model's tensors.
"""
