"""The lens: what each layer was about to say, and edits along the directions that it reads.

With h the output of layer l, the reading is `head(final_norm(J_l @ h))`. The logit lens takes J as the
identity; a Jacobian lens fits it, as the mean derivative of the last layer's output by h.
"""
