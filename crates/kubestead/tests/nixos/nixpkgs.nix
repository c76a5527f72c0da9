# The little of nixpkgs that the flake uses. `store` has each real package's version and path.
store:

let
  type = check: { inherit check; };
  lib = rec {
    types = {
      str = type builtins.isString;
      bool = type builtins.isBool;
      anything = type (_: true);
      package = type (value: value ? outPath);
      enum = values: type (value: builtins.elem value values);
      nullOr = inner: type (value: value == null || inner.check value);
      listOf = inner: type (value: builtins.isList value && builtins.all inner.check value);
      attrsOf = inner: type (value: builtins.isAttrs value && builtins.all inner.check (builtins.attrValues value));
    };
    mkOption = option: option // { _type = "option"; };
    mkEnableOption = description: mkOption { inherit description; type = types.bool; default = false; };
    mkIf = optionalAttrs;
    mkDefault = value: value;
    literalExpression = text: text;

    optional = holds: value: optionals holds [ value ];
    optionals = holds: values: if holds then values else [ ];
    optionalAttrs = holds: value: if holds then value else { };
    optionalString = holds: text: if holds then text else "";
    genAttrs = names: make: builtins.listToAttrs (map (name: { inherit name; value = make name; }) names);
    mapAttrs' = make: set: builtins.listToAttrs (builtins.attrValues (builtins.mapAttrs make set));
    hasPrefix = start: text: builtins.substring 0 (builtins.stringLength start) text == start;
    isStringLike = value: builtins.isString value || builtins.isPath value || value ? outPath;
    getBin = package: package;
    recursiveUpdate = old: new: old // builtins.mapAttrs (name: value:
      if builtins.isAttrs value && builtins.isAttrs (old.${name} or null) then recursiveUpdate old.${name} value else value
    ) new;

    fileset = { unions = paths: paths; toSource = source: source.fileset; };
    licenses.asl20 = "Apache-2.0";
    platforms.linux = [ ];
  };

  rustPlatform.buildRustPackage = recipe:
    assert builtins.all builtins.pathExists (recipe.src ++ [ recipe.cargoLock.lockFile ]);
    { inherit (recipe) version; outPath = store.${recipe.pname}.path; };

  # These are the test host's own.
  tools = [ "bash" "conntrack-tools" "glibc" "gzip" "iproute2" "iptables" "kmod" "nftables" "util-linux" "wireguard-tools" ];
  pkgs = lib.genAttrs tools (_: { outPath = "/usr"; })
    // builtins.mapAttrs (_: package: { inherit (package) version; outPath = package.path; }) store
    // {
      stdenv.hostPlatform.system = builtins.currentSystem;
      pkgsStatic.callPackage = file: _: import file { inherit lib rustPlatform; };
    };
in
{
  inherit lib;
  legacyPackages.${builtins.currentSystem} = pkgs;
}
